import os
import stat
import sys

import pytest

from stook.runtime import disk_cache
from tests.processes import run_python

CALL = """
    import stook
    assert stook.take([4, 5, 6], [2, 0]).tolist() == [6, 4]
    print(stook.stats().compilations)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STOOK_CACHE_DIR", str(tmp_path))
    return disk_cache.directory()


def test_a_second_process_compiles_nothing_until_an_entry_is_damaged(folder):
    assert [run_python(CALL), run_python(CALL)] == ["2", "0"]
    cut, flipped = folder.iterdir()
    cut.write_bytes(cut.read_bytes()[:200])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    assert [run_python(CALL), run_python(CALL)] == ["2", "0"]


def test_another_instruction_set_has_entries_of_its_own(folder, isa):
    if isa in ("baseline", "neon"):
        pytest.skip("there is no narrower one")
    assert [run_python(CALL), run_python(CALL, STOOK_CPU="baseline")] == ["2", "2"]


def test_an_unwritable_folder_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(CALL, STOOK_CACHE_DIR=tmp_path / "file" / "cache") == "2"


def test_entries_are_private_and_no_draft_is_left(folder):
    disk_cache.store("entry", b"code")
    assert disk_cache.load("entry") == b"code"
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_what_others_could_have_written_is_not_loaded(folder, monkeypatch):
    disk_cache.store("entry", b"code")
    (folder / "entry").chmod(0o666)
    assert disk_cache.load("entry") is None
    (folder / "entry").chmod(0o600)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert disk_cache.load("entry") is None


def test_an_entry_under_another_name_or_of_another_kind_is_not_loaded(folder):
    disk_cache.store("entry", b"code")
    (folder / "entry").rename(folder / "other")
    os.mkfifo(folder / "pipe", 0o600)
    (folder / "folder").mkdir()
    assert [disk_cache.load(name) for name in ("other", "pipe", "folder")] == [None] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="counts on how Linux places mappings")
def test_a_kernel_and_its_constants_stay_together_in_a_crowded_address_space():
    code = """
        import mmap, numpy as np, stook
        from stook.runtime.cpu import compiler

        def address(memory):
            return np.frombuffer(memory, np.uint8).ctypes.data

        def crowd_then_link():
            # Leaves one free page on one side of a wide gap, and all other room on the other.
            gap, pages = mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE, mmap.PROT_READ), []
            while not pages or address(pages[-1]) > address(gap):
                pages.append(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))
            kept.extend([gap, *pages[1:]])
            return linker()

        kept, linker, compiler._linker = [], compiler._linker, crowd_then_link
        for dtype in ("f4", "f8"):
            x = np.linspace(0, 1, 99, dtype=dtype)
            print(np.allclose(stook.exp(x), np.exp(x)), np.allclose(stook.tanh(x), np.tanh(x)))
    """
    assert run_python(code).split() == ["True"] * 4
