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

SIZE, BATCH, EPOCHS, RATE = 64, 32, 3, 1e-3
TRAINABLE = "layer4.1."


def pretrained_weights(path=None):
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    return load_file(path)


def digits():
    """Training images, test images, and the labels of each. The images are enlarged and scaled as ImageNet's were."""
    data = load_digits()
    grey = zoom(data.images / 16, (1, SIZE / 8, SIZE / 8), order=1)[:, None]
    mean, deviation = np.reshape([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], (2, 3, 1, 1))
    return train_test_split(((grey - mean) / deviation).astype(np.float32), data.target, test_size=0.25, random_state=0)


def prepare(weights):
    source = resnet18(weights, SIZE)
    return mt.make_trainable(
        source, optimizer=mt.Adam(RATE), batch_size=BATCH, num_classes=10, trainable=[f"{TRAINABLE}*", "fc.*"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", metavar="FILE", help="the model.safetensors of timm/resnet18.a1_in1k")
    parser.add_argument("--output", metavar="FILE", help="where to write the .ms inference model")
    options = parser.parse_args()
    x, x_test, y, y_test = digits()
    with mt.TrainModel(prepare(pretrained_weights(options.weights))) as model:
        model.fit(x, y, epochs=EPOCHS, seed=0)
        print(f"Held-out accuracy: {model.evaluate(x_test, y_test)['accuracy']:.1%}")
        if options.output:
            model.export(options.output)


if __name__ == "__main__":
    main()
