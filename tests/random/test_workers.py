"""DataLoader workers never draw the same masks, whether they are forked or spawned."""

import json
import os
import subprocess
import sys

SCRIPT = """
import json, torch, stook

class Masks(torch.utils.data.Dataset):
    def __init__(self):
        self.unseeded, self.seeded = stook.random.Generator(), stook.random.Generator(0)
        self.child, self.own = self.unseeded.spawn(1)[0], None
        self.unseeded.shapley_masks(4, 196)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        by_item = stook.random.Generator((0, index))
        generators = self.unseeded, self.child, self.own, by_item, self.seeded
        return [g.shapley_masks(8, 196).tobytes().hex() for g in generators]

def seed_worker(_):
    worker = torch.utils.data.get_worker_info()
    worker.dataset.own = stook.random.Generator(worker.seed)

if __name__ == "__main__":
    data, drawn = Masks(), {}
    for name, method in [("fork", "fork"), ("next epoch", "fork"), ("spawn", "spawn")]:
        options = {"multiprocessing_context": method, "worker_init_fn": seed_worker}
        drawn[name] = list(torch.utils.data.DataLoader(data, None, num_workers=2, **options))
    print(json.dumps(drawn))
"""


def test_no_two_workers_draw_the_same(tmp_path):
    (tmp_path / "load.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "load.py"]
    done = subprocess.run(command, env=os.environ, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    items = [item for epoch in json.loads(done.stdout).values() for item in epoch]
    distinct = [len(set(draws)) for draws in zip(*items, strict=True)]
    # Seeded by item, every run repeats. One seeded generator, copied to both workers, is the trap.
    assert distinct == [12, 12, 12, 4, 2]
