"""Boxes are drawn into their images, and must still frame the drawing after the move."""

import numpy as np
import pytest

from safelayers import Augment, SafeLayersError
from tests.support import CONFIGURATION, XLA, keras, once, spread, to_numpy

layers = keras.layers
keras_3 = pytest.mark.only("tensorflow", "jax", "torch")
BOX, BLACK = [25, 15, 60, 35], {"fill_mode": "constant"}


def scene(count=4):
    images = np.zeros((count, 60, 90, 1), "float32")
    images[:, 15:35, 25:60] = 255
    return images, np.tile(np.float32([BOX, [-1] * 4]), (count, 1, 1))


def drawn(image):
    rows, columns = np.nonzero(image[..., 0] > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_framed(images, boxes, tolerance=1.6):
    images, boxes = to_numpy(images), to_numpy(boxes)
    np.testing.assert_allclose(boxes[:, 0], [*map(drawn, images)], atol=tolerance)
    assert (boxes[:, 1:] == -1).all()
    assert (boxes[:, 0] != BOX).any()


MOVES = [
    lambda: [layers.RandomFlip(seed=1)],
    lambda: [layers.CenterCrop(41, 21)],
    lambda: [layers.CenterCrop(100, 80)],
    lambda: [layers.RandomCrop(30, 50), layers.ZeroPadding2D((1, 3))],
    lambda: [layers.Cropping2D(((2, 1), (30, 4))), layers.RandomCrop(80, 60)],
]
WARPS = [
    lambda: [layers.RandomRotation(0.1, **BLACK), layers.RandomBrightness(0.1)],
    lambda: [
        layers.RandomTranslation(0.2, 0.2, **BLACK),
        layers.RandomZoom(0.3, 0.3, **BLACK),
    ],
    lambda: [layers.RandomShear(0.3, 0.3, **BLACK)],
    lambda: [layers.Resizing(50, 40)],
    lambda: [layers.Resizing(50, 50, crop_to_aspect_ratio=True)],
    lambda: [layers.Resizing(50, 50, pad_to_aspect_ratio=True)],
]


@spread
@pytest.mark.parametrize(
    "make",
    [
        *MOVES,
        *(
            pytest.param(make, marks=keras_3)
            for make in [*WARPS, lambda: [layers.RandomPerspective(scale=0.3)]]
        ),
    ],
)
def test_boxes_move_with_their_images(make):
    assert_framed(*Augment(make(), image=0, boxes=1, bounding_box_format="xyxy")(scene()))


@pytest.mark.needs_tensorflow
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(MOVES[0], marks=pytest.mark.only("torch", "tf_keras")),
        *(pytest.param(make, marks=pytest.mark.only("tf_keras")) for make in MOVES[1:3]),
        *(pytest.param(make, marks=once) for make in MOVES[3:] + WARPS),
    ],
)
def test_they_do_so_in_a_pipeline_whose_images_differ_in_size(make):
    from safelayers.data import pipeline

    images, boxes = scene(8)
    source = (
        [x[: 60 - i] for i, x in enumerate(images)],
        [b[: 1 + i % 2] for i, b in enumerate(boxes)],
    )
    augment = Augment(make(), image=0, boxes=1, bounding_box_format="xyxy")
    assert_framed(*next(iter(pipeline(source, 8, True, augment=augment, seed=0))))


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore:(?s).*Tensor.T is deprecated")  # Keras's own
def test_boxes_follow_rand_augment_as_a_mask_does():
    images, boxes = scene()
    layer = layers.RandAugment(num_ops=2, factor=0.05)
    augment = Augment([layer], mask="mask", boxes="boxes", bounding_box_format="xyxy")
    moved = 0
    for _ in range(4):
        out = augment({"image": images.repeat(3, 3), "mask": images, "boxes": boxes})
        found = to_numpy(out["boxes"])[:, 0]
        slack = (found - [*map(drawn, to_numpy(out["mask"]))]) * [-1, -1, 1, 1]
        assert -1.6 < slack.min() <= slack.max() < 5  # a box that is turned twice grows
        moved = max(moved, np.abs(found - BOX).max())
    assert moved > 3


FORMATS = {
    "yxyx": lambda x, y, r, b, w, h: [y, x, b, r],
    "xywh": lambda x, y, r, b, w, h: [x, y, r - x, b - y],
    "center_xywh": lambda x, y, r, b, w, h: [(x + r) / 2, (y + b) / 2, r - x, b - y],
    "center_yxhw": lambda x, y, r, b, w, h: [(y + b) / 2, (x + r) / 2, b - y, r - x],
    "rel_xyxy": lambda x, y, r, b, w, h: [x / w, y / h, r / w, b / h],
    "rel_yxyx": lambda x, y, r, b, w, h: [y / h, x / w, b / h, r / w],
    "rel_xywh": lambda x, y, r, b, w, h: [x / w, y / h, (r - x) / w, (b - y) / h],
    "rel_center_xywh": lambda x, y, r, b, w, h: [
        (x + r) / 2 / w,
        (y + b) / 2 / h,
        (r - x) / w,
        (b - y) / h,
    ],
}


@spread
@pytest.mark.parametrize("name", FORMATS)
def test_formats_and_one_box_for_one_image(name):
    steps = [layers.RandomFlip(), layers.RandomCrop(40, 50)]
    box = np.float32(FORMATS[name](*BOX, 90, 60))
    image, box = Augment(steps, image=0, boxes=1, bounding_box_format=name)((scene()[0][0], box))
    np.testing.assert_allclose(
        to_numpy(box), FORMATS[name](*drawn(to_numpy(image)), 50, 40), atol=1e-5
    )


@spread
def test_a_box_that_leaves_the_frame_becomes_padding_and_lists_may_be_uneven():
    augment = Augment([layers.Cropping2D((0, (20, 0)))], boxes="b", bounding_box_format="xyxy")
    boxes = {"boxes": [[BOX, [1, 1, 9, 9]], []], "labels": [[4, 5], []], "names": "kept"}
    out = augment({"image": scene(2)[0], "b": boxes})["b"]
    assert to_numpy(out["boxes"]).tolist() == [[[5, 15, 40, 35], [-1] * 4], [[-1] * 4] * 2]
    assert (to_numpy(out["labels"]).tolist(), out["names"]) == ([[4, -1], [-1, -1]], "kept")


@spread
@keras_3
@pytest.mark.needs_tensorflow
def test_a_layer_that_states_a_format_finds_the_boxes_as_in_keras():
    from safelayers.data import pipeline

    images, boxes = scene(12)
    flip = layers.RandomFlip(bounding_box_format="xyxy")
    nested = {"boxes": boxes, "labels": np.tile([3, -1], (12, 1))}
    for key in "image", "images":
        out = Augment([flip])({key: images, "bounding_boxes": nested})
        assert_framed(out[key], out["bounding_boxes"]["boxes"], 0)
    assert_framed(*next(iter(pipeline((images, boxes), 12, True, augment=[flip]))), 0)
    source = {"images": images, "bounding_boxes": nested, "segmentation_masks": images}
    out = next(iter(pipeline(source, 12, True, augment=flip)))
    assert_framed(out["segmentation_masks"], out["bounding_boxes"]["boxes"], 0)
    np.testing.assert_array_equal(out["images"], out["segmentation_masks"])


@spread
def test_boxes_move_in_a_compiled_step_of_a_reloaded_model(tmp_path):
    inputs = {"image": keras.Input((60, 90, 1), name="image"), "b": keras.Input((2, 4), name="b")}
    steps = [layers.RandomFlip(), layers.RandomCrop(50, 80)]
    out = Augment(steps, boxes="b", bounding_box_format="xyxy")(inputs)
    keras.Model(inputs, [out["image"], out["b"]]).save(tmp_path / "a.keras")
    model, (images, boxes) = keras.models.load_model(tmp_path / "a.keras"), scene()
    assert_framed(*model({"image": images, "b": boxes}, training=True), 0)
    np.testing.assert_array_equal(model.predict({"image": images, "b": boxes}, verbose=0)[1], boxes)
    head = layers.Dense(1)(layers.Flatten()(out["b"]))
    model = keras.Model(inputs, head)
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=XLA)
    history = model.fit({"image": images, "b": boxes}, np.zeros(4), epochs=2, verbose=0)
    assert len(set(history.history["loss"])) == 2


@once
@pytest.mark.parametrize(
    ("part", "message"),
    [
        (np.zeros((4, 60, 90), "int32"), "mask='other'"),
        (np.zeros((4, 15, 23, 5)), "mask='other'"),
        (np.zeros((4, 3, 60, 90), bool), "mask='other'"),
        (np.zeros((4, 7, 4)), "boxes='other'"),
        (np.tile(BOX, (4, 1)), "boxes='other'"),
    ],
)
def test_what_would_be_left_behind_is_refused_unless_it_is_meant_to_stay(part, message):
    batch = {"image": scene()[0], "other": part, "one-hot": np.eye(4), "series": np.ones((4, 9, 3))}
    with pytest.raises(SafeLayersError, match=message):
        Augment([layers.RandomFlip()])(batch)
    assert Augment([layers.RandomFlip()], keep="other")(batch)["other"] is part
    assert Augment([layers.RandomBrightness(0.1)])(batch)["other"] is part


@once
@pytest.mark.needs_tensorflow
def test_a_pipeline_tells_one_box_from_a_row_of_four_classes():
    from safelayers.data import pipeline

    images, boxes = scene()
    flip = [layers.RandomFlip()]
    np.testing.assert_array_equal(
        next(iter(pipeline((images, np.eye(4)), 4, True, augment=flip)))[1].numpy().sum(0), 1
    )
    with pytest.raises(SafeLayersError, match="boxes=1"):
        next(iter(pipeline((images, boxes[:, 0] / 100), 4, True, augment=flip)))


def test_mistakes_are_named():
    with pytest.raises(SafeLayersError, match="what their four numbers mean"):
        Augment([], boxes="b")
    with pytest.raises(SafeLayersError, match="format corners"):
        Augment([], bounding_box_format="corners")
    with pytest.raises(SafeLayersError, match=r"boxes of shape \(4, 2, 3\)"):
        Augment([layers.RandomFlip()], 0, boxes=1, bounding_box_format="xyxy")(
            (scene()[0], np.ones((4, 2, 3)))
        )
    layer = (
        layers.RandomZoom(0.1) if CONFIGURATION == "tf_keras" else layers.RandomElasticTransform()
    )
    with pytest.raises(SafeLayersError, match="cannot move boxes with"):
        Augment([layer], boxes="b", bounding_box_format="xyxy")
