"""Time the epochs of an augmented folder of photos, without a step, beside two other loaders.

`python image_loading.py FOLDER LOADER` prints CPU seconds, on one thread. LOADER is mslite, pillow or keras. A
FOLDER that does not exist gets 64 JPEG files of 1280 by 960 pixels, cut from scikit-learn's two sample photos.
"""

import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

SIDE = 224
BATCH_SIZE = 32
EPOCHS = 3


def write_photos(folder):
    from sklearn.datasets import load_sample_images

    random = np.random.default_rng(0)
    for number, pixels in enumerate(load_sample_images().images):
        Path(folder, f"class{number}").mkdir(parents=True)
        mosaic = np.tile(pixels, (3, 3, 1))
        for index, (top, left) in enumerate(random.integers(300, size=(32, 2))):
            photo = Image.fromarray(mosaic[top : top + 960, left : left + 1280])
            photo.save(Path(folder, f"class{number}", f"{index}.jpg"), quality=90)


def mslite(folder):
    import mslite_train as mt
    from mslite_train.api.train_model import trainer_of
    from mslite_train.training.batching.data import data_of

    layers = mt.layers
    net = layers.Sequential([layers.Input((SIDE, SIDE, 3)), layers.GlobalAveragePooling2D(), layers.Dense(2)])
    trainer = trainer_of(mt.TrainModel(mt.make_trainable(net, batch_size=BATCH_SIZE), threads=1))
    data = data_of(trainer, [mt.data.images(folder, augment=True)], "fit")
    return lambda epoch: data.augmented(0, epoch).batches(epoch, seed=0)


def pillow(folder):
    """It makes the calls of Pillow that torchvision's usual transforms make, and decodes each file in each epoch."""
    files = sorted(Path(folder).rglob("*.jpg"))
    random = np.random.default_rng(0)

    def read(file):
        image = Image.open(file).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        shift = tuple(random.uniform(-0.1, 0.1, 2) * SIDE)
        image = image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR, translate=shift)
        for change in (ImageEnhance.Brightness, ImageEnhance.Contrast):
            image = change(image).enhance(random.uniform(0.8, 1.2))
        return np.asarray(image, np.float32) / 255

    starts = range(0, len(files), BATCH_SIZE)
    return lambda epoch: (np.stack([read(file) for file in files[start : start + BATCH_SIZE]]) for start in starts)


def keras(folder):
    """It keeps the resized images in memory, as Keras's guides advise."""
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    layers = keras.layers
    geometry = [layers.RandomTranslation(0.1, 0.1), layers.RandomZoom(0.15), layers.RandomRotation(10 / 360)]
    light = [layers.RandomBrightness(0.2), layers.RandomContrast(0.2), layers.Rescaling(1 / 255)]
    changes = keras.Sequential([layers.RandomFlip("horizontal"), *geometry, *light])
    dataset = keras.utils.image_dataset_from_directory(folder, image_size=(SIDE, SIDE), batch_size=BATCH_SIZE)
    augmented = dataset.cache().map(lambda x, y: (changes(x, training=True), y))
    return lambda epoch: augmented


def main(folder, loader):
    if not Path(folder).exists():
        write_photos(folder)
    batches_of = {"mslite": mslite, "pillow": pillow, "keras": keras}[loader](folder)
    for epoch in range(EPOCHS):
        start = time.process_time()
        count = sum(1 for _ in batches_of(epoch))
        print(f"{loader}, epoch {epoch + 1}: {time.process_time() - start:.3f} s for {count} batches")


if __name__ == "__main__":
    main(*sys.argv[1:])
