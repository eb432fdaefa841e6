"""DataLoader workers never draw the same masks, whether they are forked or spawned."""

import json
import multiprocessing
import os
import subprocess
import sys

from stook.random import Generator

SCRIPT = """
import json, torch, stook

GLOBAL = stook.random.Generator(1)

class Masks(torch.utils.data.Dataset):
    def __init__(self):
        self.unseeded, self.seeded = stook.random.Generator(), stook.random.Generator(0)
        self.child = self.unseeded.spawn(1)[0]
        self.unseeded.shapley_masks(4, 196)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        by_item, seeded_child = stook.random.Generator((0, index)), self.seeded.spawn(1)[0]
        generators = self.unseeded, self.child, GLOBAL, by_item, self.seeded, seeded_child
        return [g.shapley_masks(8, 196).tobytes().hex() for g in generators]

def run(*methods):
    data, items = Masks(), []
    for method in methods:
        items += torch.utils.data.DataLoader(
            data, None, num_workers=2, multiprocessing_context=method
        )
    assert (data.seeded.random(4) == stook.random.Generator(0).random(4)).all()
    return list(zip(*items))

if __name__ == "__main__":
    print(json.dumps([run("fork", "spawn", "fork"), run("fork", "fork", "fork")]))
"""


def test_no_two_workers_or_epochs_draw_the_same_and_seeded_runs_repeat(tmp_path):
    (tmp_path / "load.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "load.py"]
    done = subprocess.run(command, env=os.environ, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)
    assert [len(set(draws)) for draws in first] == [12, 12, 12, 4, 12, 12]
    assert [a == b for a, b in zip(first, second, strict=True)] == [False] * 3 + [True] * 3


def test_a_seeded_generator_keeps_its_draws_in_any_other_process():
    context, g = multiprocessing.get_context("fork"), Generator(0)
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(g.seed))
    child.start(), child.join()
    assert ours.poll()
    assert ours.recv() == 0
