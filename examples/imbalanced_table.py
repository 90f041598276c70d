"""Find the rare faults in a table of made-up sensor readings, with class weights and metrics for rare classes.

It needs the `examples` extra. From a CSV file, the same run is:

    mslite-train fit net.ms readings.csv --label state --class-weight balanced --metrics balanced_accuracy
"""

from sklearn.datasets import make_classification
from sklearn.metrics import recall_score
from sklearn.model_selection import train_test_split
from small_nets import dense_net

import mslite_train as mt


def faults_found(labels, outputs):
    """A custom metric: the share of the faults that the model detects."""
    return recall_score(labels, outputs.argmax(axis=1))


def main():
    # 97% of the samples are normal, so a model that never reports a fault already has that accuracy.
    readings, states = make_classification(
        n_samples=8000, n_features=12, n_informative=6, weights=[0.97], flip_y=0, random_state=0
    )
    x, x_test, y, y_test = train_test_split(readings, states, stratify=states, random_state=0)
    source = dense_net(inputs=12, width=16, outputs=2)
    training_model = mt.make_trainable(source, optimizer=mt.Adam(0.003), batch_size=64)
    for class_weight in (None, "balanced"):
        with mt.TrainModel(training_model) as model:
            model.set_class_names(["normal", "fault"])
            model.fit(x, y, epochs=5, class_weight=class_weight, seed=0)
            scores = model.evaluate(x_test, y_test, metrics=["balanced_accuracy", faults_found])
        print(f"class_weight={class_weight}:", ", ".join(f"{name} {score:.3f}" for name, score in scores.items()))


if __name__ == "__main__":
    main()
