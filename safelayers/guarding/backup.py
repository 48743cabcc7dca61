"""A backup keeps the values that variables had before a step, so that it can be undone."""

from collections.abc import Callable, Iterable

from safelayers.frameworks import KerasVariable, Tensor, native


class Backup:
    """This holds one step's copies on the device. `snapshots.py` keeps lasting ones on the host."""

    def __init__(self) -> None:
        self._trace = native.current_trace()
        self._saved: dict[int, tuple[KerasVariable, Tensor]] = {}
        # A step may call another model's `train_on_batch`, which its own fault must undo too.
        self.outer: Backup | None = None
        # These undo changes to state that is not held in variables, as a torch optimizer's is.
        self.undos: list[Callable[[], None]] = []
        # A function that the step calls may be traced only once. Later steps will not see it
        # write to these variables, so they must be told.
        self.written_in_inner_traces: list[KerasVariable] = []

    def __contains__(self, variable: KerasVariable) -> bool:
        return id(native.local_variable(variable)) in self._saved

    def keep(self, variables: Iterable[KerasVariable]) -> None:
        """Copy each variable that has no copy yet. Call this before the step writes to it."""
        is_inner = native.current_trace() is not self._trace
        new: dict[int, KerasVariable] = {}
        for variable in variables:
            if self.outer is not None and native.is_variable(variable):
                self.outer.keep([variable])
            local = native.local_variable(variable)
            if id(local) in self._saved:
                continue
            if not is_inner:
                new[id(local)] = local
            elif (value := native.read_in(self._trace, local)) is not None:
                self._saved[id(local)] = local, value
                self.written_in_inner_traces.append(variable)
        for local, copy in zip(new.values(), native.copies([*new.values()]), strict=True):
            self._saved[id(local)] = local, copy

    def values_before(self, variables: Iterable[KerasVariable]) -> list[Tensor]:
        """Return the old values of these variables, or the present one of any that has no copy."""
        return [
            native.value_of_copy(*self._saved[id(v)]) if id(v) in self._saved else native.read(v)
            for v in map(native.local_variable, variables)
        ]

    def rollback(self) -> None:
        for variable, copy in self._saved.values():
            variable.assign(native.value_of_copy(variable, copy))
        for undo in reversed(self.undos):
            undo()

    def rollback_if(self, condition: Tensor, unchanged: Iterable[KerasVariable] = ()) -> None:
        """Roll back on the device, without telling the host. This uses the copies up."""
        skipped = {id(native.local_variable(variable)) for variable in unchanged}
        pairs = [pair for key, pair in self._saved.items() if key not in skipped]
        self._saved = {}
        native.rollback_if(condition, [v for v, _ in pairs], [value for _, value in pairs])
