"""The thread pool's translation into LLVM IR, which is kept so that no process waits for Numba."""

import llvmlite.binding as llvm
import pytest

from functrace.kernels.backends.cpu.threads import pool, translate


def test_the_translation_is_of_the_present_sources():
    first_line = pool.TRANSLATION.read_text().splitlines(keepends=True)[0]
    assert first_line == translate.heading(), f"Run `python -m {translate.__name__}`."


@pytest.mark.parametrize(
    ("machine", "triple", "instruction"),
    [("AMD64", "x86_64-pc-windows-msvc", "pause"), ("arm64", "arm64-apple-darwin", "yield")],
)
def test_the_translation_compiles_for_other_systems(machine, triple, instruction, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(pool.platform, "machine", lambda: machine)
    text = pool.pool_text()
    assert f'asm sideeffect "{instruction}"' in text
    # llvmlite can assemble inline instructions only for the processor that it runs on.
    module = llvm.parse_assembly(text.replace(f'"{instruction}"', '""'))
    assembly = llvm.Target.from_triple(triple).create_target_machine().emit_assembly(module)
    assert all(f"{name}:" in assembly for name in pool.ENTRIES)
    assert all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration)
