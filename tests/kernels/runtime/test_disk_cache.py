"""The disk cache, under the ways in which disks and processes fail."""

import concurrent.futures
import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import functrace as ft
from functrace.kernels.backends.cpu import machine
from functrace.kernels.runtime import cache_key, disk_cache
from tests.support.processes import posix


@pytest.fixture
def folder(tmp_path):
    with ft.config.override("cache_dir", tmp_path):
        yield tmp_path / "code"


def fetch(key, contents):
    return disk_cache.cached([key], lambda: contents)


def test_an_entry_is_built_once(folder):
    assert [fetch("a", b"first"), fetch("a", b"second"), fetch("b", b"x")] == [b"first"] * 2 + [
        b"x"
    ]


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-1],
    "one bit": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "zeros": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again_and_mended(folder, damage):
    fetch("a", b"old code")
    (entry,) = folder.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert fetch("a", b"new code") == fetch("a", b"not built") == b"new code"


def test_an_entry_under_the_name_of_another_is_refused(folder):
    fetch("a", b"for a")
    (first,) = folder.iterdir()
    fetch("b", b"for b")
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    assert fetch("b", b"again") == b"again"


def test_writers_that_race_see_only_whole_entries(folder):
    def work(number):
        with ft.config.override("cache_dir", folder.parent):
            return [fetch(str(key), bytes([number]) * 100_000) for key in range(20)]

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        found = [contents for batch in threads.map(work, range(8)) for contents in batch]
    assert all(contents == contents[:1] * 100_000 for contents in found)
    assert len(list(folder.iterdir())) == 20


@posix
def test_a_kill_during_a_write_leaves_no_entry(folder):
    script = (
        "import os; from functrace.kernels.runtime import disk_cache as cache; "
        "os.replace = lambda *paths: os.kill(os.getpid(), 9); cache.cached(['a'], lambda: b'lost')"
    )
    environment = os.environ | {"FUNCTRACE_CACHE_DIR": str(folder.parent)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -9
    assert len(list(folder.iterdir())) == 1 and fetch("a", b"built") == b"built"


@posix
def test_a_full_disk_costs_only_time(folder):
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        contents = fetch("a", bytes(100_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents == bytes(100_000) and not list(folder.iterdir())


def test_a_read_only_disk_is_still_read(folder):
    fetch("a", b"old")
    refuse = mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system"))
    with mock.patch("os.utime", refuse), mock.patch("tempfile.mkstemp", refuse):
        assert fetch("a", b"new") == b"old" and fetch("b", b"new") == b"new"


def test_a_file_in_the_place_of_the_folder_costs_only_time(folder):
    folder.write_text("")
    assert [fetch("a", b"1"), fetch("a", b"2")] == [b"1", b"2"]


@posix
def test_entries_are_private_and_a_folder_that_others_can_write_is_not_trusted(folder):
    fetch("a", b"ours")
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))
    folder.chmod(0o777)
    assert fetch("a", b"built") == b"built"


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "SIZE_LIMIT", 100_000)
    for key in range(40):
        fetch(str(key), bytes(10_000))
        for entry in folder.iterdir():  # a file's time is too coarse to tell these writes apart
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        assert fetch("favourite", b"%d" % key) == b"0"
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 100_000


def test_editing_any_source_file_changes_the_compilers_version(tmp_path):
    source = Path(ft.__file__).parent
    shutil.copytree(source, tmp_path / "functrace", ignore=shutil.ignore_patterns("__pycache__"))
    script = f"""
import pathlib
from {cache_key.__name__} import compiler_version
versions = [compiler_version()]
folders = {{path.parent: path for path in pathlib.Path("functrace").rglob("*.*")}}
for path in folders.values():
    path.write_text(path.read_text() + " ")
    versions.append(compiler_version.__wrapped__())
assert len(set(versions)) == len(versions) > 20
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-Bc", script], cwd=tmp_path, env=environment, check=True)


def test_another_processor_or_llvm_has_its_own_entries():
    keys = {repr(machine.cache_key("text"))}
    other = machine.processor()._replace(features="")
    with mock.patch.object(machine, "processor", lambda: other):
        keys.add(repr(machine.cache_key("text")))
    with mock.patch.object(machine.llvm, "llvm_version_info", (1, 0, 0)):
        keys.add(repr(machine.cache_key("text")))
    assert len(keys) == 3


def test_compiled_code_is_reused_and_survives_damage(cpu_code, tmp_path, monkeypatch):
    run = lambda: ft.jit(lambda x: 3 * x + 1)(2)
    run()  # what a process loads only once must not count
    with ft.config.override("cache_dir", tmp_path):
        assert run() == 7
        for entry in (tmp_path / "code").iterdir():
            entry.write_bytes(DAMAGE["one bit"](entry.read_bytes()))
        assert run() == 7
        monkeypatch.delattr(machine, "emit_object")
        assert run() == 7
