"""Write the logs of a simulated pump, for docs/sensor-logs.md: three accelerations, a pressure and a temperature.

pump.csv has a column with the pump's state. healthy.csv has no faults and no labels. In today.csv, a bearing wears
halfway through.
"""

import numpy as np

RATE = 100  # Rows in a second.
ROWS_IN_A_STATE = 800


def readings(state, random):
    """Return the rows of one stretch in that state, in m/s², Pa and °C."""
    seconds = np.arange(ROWS_IN_A_STATE) / RATE
    angle = 2 * np.pi * (random.normal(7, 0.1) * seconds + random.random())
    swing = 0 if state == "idle" else random.normal(0.3, 0.02)
    rows = random.normal([0, 0, 9.81, 101325, 40], [0.03, 0.03, 0.03, 8, 0.2], (ROWS_IN_A_STATE, 5))
    rows[:, :3] += swing * np.c_[np.sin(angle), np.cos(angle), 0.3 * np.sin(2 * angle)]
    rows[:, 3] += 1000 * swing
    if state == "worn":
        rows[:, 0] += 0.1 * np.sin(4.6 * angle)
    return rows


def write(path, states, seed, *, labelled=False):
    random = np.random.default_rng(seed)
    with open(path, "w") as file:
        print("time,ax,ay,az,pressure,temperature" + (",state" if labelled else ""), file=file)
        for stretch, state in enumerate(states):
            for number, row in enumerate(readings(state, random), stretch * ROWS_IN_A_STATE):
                cells = [f"{number / RATE:.2f}", *(f"{value:.3f}" for value in row)]
                print(*cells, *([state] if labelled else []), sep=",", file=file)


if __name__ == "__main__":
    write("pump.csv", ["idle", "running", "worn"] * 5, seed=0, labelled=True)
    write("healthy.csv", ["idle", "running", "running"] * 5, seed=1)
    write("today.csv", ["running", "running", "worn", "worn"], seed=2)
