"""Reads what `mslite-train fit auto` is to learn from its data, and opens the net that is designed for that."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from typing import Any

from mslite_train.api.train_model import trainer_of
from mslite_train.arguments import check_integer
from mslite_train.cli import common, fit_heads
from mslite_train.cli.auto import designer_for
from mslite_train.cli.auto.design import Task
from mslite_train.cli.fit_defaults import Budget
from mslite_train.cli.fit_start import Start, classes_of, default_to_adam, open_trainable
from mslite_train.cli.samples import dataset_of
from mslite_train.compiler.survey import Survey
from mslite_train.data.dataset import Dataset
from mslite_train.data.folder_dataset import FolderDataset
from mslite_train.data.image_dataset import ImageDataset
from mslite_train.data.table_dataset import TableDataset
from mslite_train.errors import InputError

_RAW_PIXEL_STD = 1 / 255
# At a new net's high learning rate the validation loss is noisy, and one lucky epoch must not end the run.
_AUTO_PATIENCE_SHARE = 0.5
# The flags that change a trained net, and so have no use with `auto`.
_SOURCE_FLAGS = (
    "trainable", "num_classes", "keep_head", "lora", "quantize_frozen", "quantize_aware", "freeze_statistics", "calls",
    "state", "train_output", "input_shape", "batch_axis",
)  # fmt: skip


def start_auto(options: argparse.Namespace, arguments: dict[str, Any]) -> Start:
    for name in _SOURCE_FLAGS:
        if getattr(options, name) not in (None, False, []):
            raise InputError(f"{common.flag_of(name)} is for a source, and auto makes a new net. Leave it out.")
    if options.mean or options.std:
        raise InputError("A net of auto takes raw values, and scales them itself. Leave out --mean and --std.")
    os.stat(options.data[0])  # A mistyped folder would be taken for a file of arrays.
    data = _data_for_auto(options)
    design_net = designer_for(data)
    task = _task_of(options, data)
    design = design_net(task)
    arguments.setdefault("loss", design.loss or ("cross_entropy" if task.class_count else "mse"))
    arguments.setdefault("batch_size", design.batch_size)
    default_to_adam(arguments, design.learning_rate, design.weight_decay)
    model, file_size = open_trainable(options, design.net, arguments)
    file = trainer_of(model).file
    std = (_RAW_PIXEL_STD,) if isinstance(data, ImageDataset) else ()
    file.set_metadata(replace(file.manifest.metadata, mean=(), std=std))
    budget = Budget(
        steps=design.steps,
        max_epochs=design.max_epochs,
        patience_share=_AUTO_PATIENCE_SHARE,
        has_new_norms=bool(file.running_statistic_names()),
    )
    note = f"The net takes samples of the shape {list(model.inputs[0].shape[1:])}."
    if not task.has_labels:
        note += " No column was taken for labels, so it is an anomaly detector. To predict a column, pass --label."
    return Start(model, data, file_size, budget, note)


def _data_for_auto(options: argparse.Namespace) -> Dataset:
    """Images and sounds are augmented. But images are not flipped, since left and right may be what tells the class."""
    data = dataset_of(options, options.data)
    if not isinstance(data, FolderDataset) or options.no_augment or options.augment:
        return data
    changes = ["flip=0", *(options.augment_with or ())] if isinstance(data, ImageDataset) else None
    return dataset_of(common.with_options(options, augment=True, augment_with=changes), options.data)


def _task_of(options: argparse.Namespace, data: Dataset) -> Task:
    task = Task(data=data, sample_shape=data.sample_shape, seed=options.seed or 0)
    if options.image_size:
        if not isinstance(data, ImageDataset):
            raise InputError("--image-size is for images. Leave it out.")
        height, width = (check_integer("--image-size", side, 1) for side in options.image_size)
        task = replace(task, sample_shape=(height, width, task.sample_shape[-1]), is_shape_chosen=True)
    if classes := classes_of(options, data, Survey()):
        fit_heads.check_has_several(classes)
        return replace(task, class_count=len(classes))
    if not isinstance(data, TableDataset):
        return task
    if data.label_values is None and data.class_names:
        raise InputError("The labels are names, and --loss is one for numbers. Leave it out.")
    return replace(task, label_values=data.label_values)
