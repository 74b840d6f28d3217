"""Stand-ins for NVIDIA's driver and CUDA's libraries, which are enough to find a GPU and not to use one."""

import shutil
import subprocess

import pytest

DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Stand-in", size); return 0; }
int cuDeviceGetPCIBusId(char *id, int size, int device) { strncpy(id, "0000:00:00.0", size); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 1L << 34; return 0; }
/* 75 and 76 ask for the compute capability, which is 8.0. Any other number just has to be plausible. */
int cuDeviceGetAttribute(int *value, int what, int device) { *value = what == 76 ? 0 : 8; return 0; }
"""


def library(path, source="", *options):
    """Compile a shared library whose soname is its file's name. Skip the test without a compiler."""
    if not shutil.which("cc"):
        pytest.skip("no C compiler is installed")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, *options, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def driver(path, status=0, version=12040):
    """Compile a driver of one GPU, whose `cuInit` returns `status`."""
    return library(path, DRIVER, f"-DSTATUS={status}", f"-DVERSION={version}")
