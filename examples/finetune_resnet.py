"""Fine-tune a ResNet-18 that was trained on ImageNet: a new head and the last block learn handwritten digits.

It needs the `examples` extra, and downloads timm/resnet18.a1_in1k (47 MB) unless --weights names that file.
"""

import argparse

import numpy as np
from resnet_onnx import resnet18
from safetensors.numpy import load_file
from scipy.ndimage import zoom
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mslite_train as mt

IMAGE_SIZE = 64
BATCH_SIZE = 32
EPOCHS = 3
LEARNING_RATE = 1e-3
LAST_BLOCK = "layer4.1"
# The statistics of each colour channel, by which the net's training images were normalized.
IMAGENET_MEAN = np.reshape([0.485, 0.456, 0.406], (3, 1, 1))
IMAGENET_STD = np.reshape([0.229, 0.224, 0.225], (3, 1, 1))


def pretrained_weights(path=None):
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    return load_file(path)


def split_digits():
    """Return x_train, x_test, y_train and y_test. The images are enlarged, and normalized as ImageNet's were."""
    digits = load_digits()  # Grey images of 8 by 8 pixels, with values from 0 to 16.
    factor = IMAGE_SIZE / 8
    grey = zoom(digits.images / 16, (1, factor, factor), order=1)
    images = (grey[:, None] - IMAGENET_MEAN) / IMAGENET_STD  # Broadcasting makes three channels of the one.
    return train_test_split(images.astype(np.float32), digits.target, test_size=0.25, random_state=0)


def make_training_model(weights):
    """Return a training model with a new head of 10 classes, in which only the head and the last block train."""
    return mt.make_trainable(
        resnet18(weights, IMAGE_SIZE),
        optimizer=mt.Adam(LEARNING_RATE),
        batch_size=BATCH_SIZE,
        num_classes=10,
        trainable=[f"{LAST_BLOCK}.*", "fc.*"],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", metavar="FILE", help="the model.safetensors of timm/resnet18.a1_in1k")
    parser.add_argument("--output", metavar="FILE", help="where to write the .ms inference model")
    options = parser.parse_args()
    x, x_test, y, y_test = split_digits()
    weights = pretrained_weights(options.weights)
    with mt.TrainModel(make_training_model(weights)) as model:
        model.fit(x, y, epochs=EPOCHS, seed=0)
        print(f"Held-out accuracy: {model.evaluate(x_test, y_test)['accuracy']:.1%}")
        if options.output:
            model.export(options.output)


if __name__ == "__main__":
    main()
