"""From LLVM text to machine code in memory. No other module touches llvmlite."""

from __future__ import annotations

import functools
import struct

import llvmlite.binding as llvm

from jitcore.lowering.cpu.target import Target

VERSION = ".".join(map(str, llvm.llvm_version_info))

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


def host() -> Target:
    """The processor that this process runs on."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _new_machine(target: Target, effort: int = 2) -> llvm.TargetMachine:
    if target.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # Without this, LLVM would branch for each lane of an AVX2 gather on most processors.
    features = target.features + ",+fast-gather" * target.gathers
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=effort, jit=True
    )


_shared_machine = functools.cache(_new_machine)


def assemble(text: str, target: Target, effort: int = 2) -> bytes:
    """An object file. No IR passes run: they are slow, they leak, and the text needs none."""
    machine = _shared_machine(target, effort)
    # A context keeps every constant that it has seen, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


def imports(code: bytes) -> list[str]:
    """The functions that an ELF object file calls but does not define."""
    if not code.startswith(b"\x7fELF"):
        return []
    start, count = struct.unpack_from("<40xQ12xH", code)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", code[start : start + 64 * count]))
    _, offset, size, link = next(section for section in sections if section[0] == 2)
    symbols = struct.iter_unpack("<I2xH16x", code[offset : offset + size])
    names = [sections[link][1] + name for name, section in symbols if name and not section]
    return [code[name : code.index(0, name)].decode() for name in names]


class Library:
    """An object file in executable memory, which is released along with this object."""

    def __init__(self, code: bytes, target: Target) -> None:
        # An engine destroys its machine, so it cannot have the shared one.
        module = llvm.parse_assembly("")
        module.triple = target.triple
        self._engine = llvm.create_mcjit_compiler(module, _new_machine(target))
        self._engine.remove_module(module)  # It only names the processor, and need not be compiled.
        # LLVM would link these to address 0.
        if missing := [name for name in imports(code) if not llvm.address_of_symbol(name)]:
            raise RuntimeError(
                f"code for the {target.cpu} processor calls {', '.join(missing)}, "
                "which no library of this process defines"
            )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


def define(symbol: str, address: int) -> None:
    """Let libraries call the function at this address."""
    llvm.add_symbol(symbol, address)
