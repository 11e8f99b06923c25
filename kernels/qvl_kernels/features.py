"""The features of this CPU, by LLVM's names."""

import ctypes
import os
import sys

from llvmlite import binding

# This is the process's architecture. An x64 Python on Windows on Arm is emulated, and `platform` names the machine's.
IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))
AT_HWCAP, AT_HWCAP2 = 16, 26
# Linux's entry of the auxiliary vector, and the bit in it, for each feature.
LINUX_BITS = {"fullfp16": (AT_HWCAP, 10), "dotprod": (AT_HWCAP, 20), "i8mm": (AT_HWCAP2, 13), "bf16": (AT_HWCAP2, 14)}
MACOS_NAMES = {"i8mm": b"hw.optional.arm.FEAT_I8MM", "bf16": b"hw.optional.arm.FEAT_BF16"}
PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43


def _arm_extensions() -> set[str]:
    """Ask the operating system for Arm's arithmetic extensions, which LLVM does not report."""
    if sys.platform == "win32":
        has_dot = ctypes.windll.kernel32.IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)
        return {"dotprod"} if has_dot else set()
    libc = ctypes.CDLL(None)
    if sys.platform == "linux":
        return {name for name, (entry, bit) in LINUX_BITS.items() if libc.getauxval(entry) >> bit & 1}
    if sys.platform != "darwin":
        return set()

    def has(name: bytes) -> bool:
        value, size = ctypes.c_int(0), ctypes.c_size_t(4)
        libc.sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(value.value)

    on_every_mac = {"dotprod", "fullfp16"}
    return on_every_mac | {feature for feature, name in MACOS_NAMES.items() if has(name)}


def _host_features() -> str:
    try:
        listed = binding.get_host_cpu_features().flatten()
    except RuntimeError:
        listed = ""
    return ",".join(filter(None, [listed, *(f"+{name}" for name in sorted(_arm_extensions() if IS_ARM else ()))]))


# Numba's variables narrow the features. They are read here, since importing Numba would double the time of a start.
CPU = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
LISTED = os.environ.get("NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else _host_features())
FEATURES = frozenset(feature[1:] for feature in LISTED.split(",") if feature.startswith("+"))
