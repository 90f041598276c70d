from support import run_python

# The children are forks of a process that has imported everything and opened no model, so that the kills fall into
# the training and its writes, and not into Python's start.
SCRIPT = """
    import os, random, signal, time
    import numpy as np, support, mslite_train as mt, mslite_train.training.loop
    from safetensors.numpy import load_file

    os.chdir(os.environ["FOLDER"])
    rng = np.random.default_rng(0)
    x, y = rng.random((200, 8)), rng.random(200)
    mt.runtime_info()

    def run(path, kill_after=None):
        if not (child := os.fork()):
            model = support.open_model("regressor_mse_adam")
            history = model.fit(x, y, epochs=3, seed=0, schedule=mt.schedules.cosine(0.01, steps=21),
                                checkpoint=path, checkpoint_every=1)
            history.to_csv(path + ".csv")
            os._exit(0)
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    start = time.perf_counter()
    assert run("whole") == 0
    duration, killed, resumed = time.perf_counter() - start, 0, 0
    random.seed(0)
    while killed < 100:
        status = run("run", random.uniform(0, duration))
        duration *= 1.05 if status else 0.8  # It follows the machine's load, so that a few runs end before their kill.
        assert status in (0, -signal.SIGKILL)
        killed += bool(status)
        resumed += bool(status) and os.path.exists("run")
        assert run("run") == 0
        support.assert_same_weights(load_file("run"), load_file("whole"))
        assert open("run.csv").read() == open("whole.csv").read()
        os.remove("run")
    print(killed, resumed)
"""


def test_100_killed_runs_resume_and_end_as_an_undisturbed_one(tmp_path):
    result = run_python(SCRIPT, timeout=600, FOLDER=tmp_path)
    assert result.returncode == 0, result.stderr
    killed, resumed = map(int, result.stdout.split())
    print(f"{killed} runs were killed, {resumed} of them after their first checkpoint.")
    assert resumed > 0
