"""The smallest model of each family of `keras.applications`, and the side of its smallest input."""

SMALLEST_INPUTS = {
    "ConvNeXtTiny": 32,
    "DenseNet121": 32,
    "EfficientNetB0": 32,
    "EfficientNetV2B0": 32,
    "InceptionResNetV2": 75,
    "InceptionV3": 75,
    "MobileNet": 32,
    "MobileNetV2": 32,
    "MobileNetV3Small": 32,
    "NASNetMobile": 32,
    "ResNet50": 32,
    "ResNet50V2": 32,
    "VGG16": 32,
    "Xception": 71,
}
ONLY_IN_KERAS_2 = {"RegNetX002": 32, "RegNetY002": 32, "ResNetRS50": 32}
SMALLEST_INPUTS |= ONLY_IN_KERAS_2


def of(configuration):
    return [n for n in SMALLEST_INPUTS if configuration == "tf_keras" or n not in ONLY_IN_KERAS_2]
