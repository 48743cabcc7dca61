"""This module reads the vocabulary of a pretrained model, whose tokens have their ids already."""

import collections
import numbers
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from safelayers.errors import SafeLayersError

# Tokenizers write the tokens that are no text as <s> or [UNK].
_SPECIAL = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_BLANK_NAMES = ("<pad>", "[pad]", "<blank>", "[blank]", "<blk>")


class Vocabulary(NamedTuple):
    tokens: tuple[str, ...]  # A token's place is its id.
    blank: int
    separator: int | None
    special: tuple[int, ...]


def read_vocabulary(vocab: Any, blank: Any, separator: Any, special: Any) -> Vocabulary:
    """Check the arguments of `Alphabet.from_vocab`, and turn each token among them into its id."""
    tokens = _in_order(vocab)
    fix = 'Name the blank. If the vocabulary leaves it out, add it, as in [*vocab, "<pad>"].'
    is_from_the_end, blank = _is_id(blank) and blank < 0, _id_of(blank, "blank", tokens, fix)
    if is_from_the_end and tokens[blank] and not _SPECIAL.fullmatch(tokens[blank]):
        raise _error(f"got a negative blank, which would be the token {tokens[blank]!r}. {fix}")
    if separator is not None:
        fix = "Name the token between words, or pass separator=None."
        separator = _id_of(separator, "separator", tokens, fix)
        if separator == blank:
            raise _error(f"got {tokens[blank]!r} as both the blank and the separator. {fix}")
    if special is None:
        special = filter(_SPECIAL.fullmatch, tokens)
    elif isinstance(special, str) or not isinstance(special, Iterable):
        special = [special]
    ids = {_id_of(token, "special", tokens, "Leave it out.") for token in special}
    ids -= {blank, separator}
    for number, token in enumerate(tokens):
        if number in (blank, separator) or number in ids:
            continue
        if not token:
            raise _error(f'got an empty token at {number}. If it is the blank, pass blank="".')
        if separator is not None and tokens[separator] in token:
            raise _error(
                f"got the separator {tokens[separator]!r}, but the token {token!r} holds it too, "
                "so it does not stand alone between words. Pass separator=None for word pieces."
            )
    return Vocabulary(tokens, blank, separator, tuple(sorted(ids)))


def refuse_vocabulary(given: Any, symbols: tuple[str, ...]) -> None:
    """Raise if `Alphabet` would give new ids to the tokens of a vocabulary."""
    blank = next((symbol for symbol in symbols if symbol.lower() in _BLANK_NAMES), None)
    is_counts = isinstance(given, collections.Counter)
    ids = list(given.values()) if isinstance(given, Mapping) and not is_counts else []
    if blank is not None:
        found, argument = f"the token {blank!r}", f", blank={blank!r}"
    elif ids and all(map(_is_id, ids)) and ids != list(range(1, len(ids) + 1)):
        found, argument = "a dict of ids", ""
    else:
        return
    raise SafeLayersError(
        f"Alphabet got {found}, as from a tokenizer, but it would number the symbols anew from 1, "
        f"and misread that model's classes. Write Alphabet.from_vocab(vocab{argument}), which "
        "keeps the ids. If you have no trained model, pass a list of the symbols without a blank.",
        "invalid_argument",
    )


def _in_order(vocab: Any) -> tuple[str, ...]:
    """Return the tokens of a dict or a list in the order of their ids."""
    if isinstance(vocab, str | bytes | set | frozenset) or not isinstance(vocab, Iterable):
        raise _error(
            f"got {reprlib.repr(vocab)}, but it needs a dict from tokens to ids, such as "
            "tokenizer.get_vocab(), or a list of tokens in the order of their ids."
        )
    if isinstance(vocab, Mapping):
        if all(map(_is_id, vocab)):
            pairs = list(vocab.items())
        elif all(map(_is_id, vocab.values())):
            pairs = [(number, token) for token, number in vocab.items()]
        else:
            raise _error(
                f"got {reprlib.repr(vocab)}, but each token needs an integer id. "
                "If it holds a vocabulary for each language, pass one of them."
            )
        by_id = dict(pairs)
        if missing := [number for number in range(len(pairs)) if number not in by_id]:
            raise _error(
                f"got {len(pairs)} tokens, but none has the id {missing[0]}. Give each class of "
                "the model one token, and the blank too."
            )
        vocab = [by_id[number] for number in range(len(pairs))]
    tokens = list(vocab)
    if len(tokens) < 2 or not all(isinstance(token, str) for token in tokens):
        raise _error(f"got {reprlib.repr(tokens)}, but it needs two or more strings.")
    token, count = collections.Counter(tokens).most_common(1)[0]
    if count > 1:
        raise _error(f"got the token {token!r} {count} times, but each must come once.")
    return tuple(map(str, tokens))


def _id_of(token: Any, name: str, tokens: tuple[str, ...], fix: str) -> int:
    if _is_id(token) and -len(tokens) <= token < len(tokens):
        return int(token) % len(tokens)
    if isinstance(token, str) and token in tokens:
        return tokens.index(token)
    others = [x for x in tokens if not x.isalnum()]
    raise _error(
        f"got {name}={token!r}, which is none of the {len(tokens)} tokens or their ids. Those that "
        f"are no letters or digits are {others[:12]}. {fix}"
    )


def _is_id(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _error(message: str) -> SafeLayersError:
    return SafeLayersError(f"Alphabet.from_vocab {message}", "invalid_argument")
