"""Builds plant.c, and packs it as an FMU of FMI 2 or 3."""

import os
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import fmpy
from fmpy import fmi2, fmi3

from harness.util import assets

COMPLETE, LACKS_LAG, LACKS_COUNT, LOAD_FAILS, LOAD_CRASHES = range(5)  # the values of `flaw`
INPUT = 'causality="input"'
OUTPUT = 'causality="output"'
PARAMETER = 'causality="parameter" variability="fixed"'
DISCRETE = 'variability="discrete"'
# Each has its name, value reference, type in FMI 2, attributes, and the attributes of its value.
SCALARS = [
    ("u", 0, "Real", INPUT, 'start="0" min="-1" max="1"'),
    ("x", 1, "Real", f'{OUTPUT} initial="exact"', 'start="0"'),
    ("gain", 2, "Real", 'causality="parameter" variability="tunable"', 'start="1" min="0" max="10"'),
    ("limit", 3, "Real", PARAMETER, 'start="1e9"'),
    ("fail_at", 4, "Real", PARAMETER, 'start="1e9"'),
    ("body.mass", 5, "Real", PARAMETER, 'start="1"'),
    ("cost", 6, "Real", "", ""),
    ("gear", 7, "Integer", f"{INPUT} {DISCRETE}", 'start="1" min="1" max="3"'),
    ("status", 8, "Integer", PARAMETER, 'start="0"'),
    ("flaw", 9, "Integer", PARAMETER, 'start="0"'),
    ("brake", 10, "Boolean", f"{INPUT} {DISCRETE}", 'start="false"'),
    ("is_high", 11, "Boolean", f"{OUTPUT} {DISCRETE}", ""),
    ("label", 13, "String", PARAMETER, ""),
]
ELEMENTS = [
    ("v[1]", 16, "Real", INPUT, 'start="0"'),
    ("v[2]", 17, "Real", INPUT, 'start="0"'),
    ("w[1]", 24, "Real", OUTPUT, ""),
    ("w[2]", 25, "Real", OUTPUT, ""),
]
ARRAYS = """<UInt64 name="n" valueReference="12" causality="structuralParameter" start="2"/>
<Float64 name="v" valueReference="16" causality="input" start="0 0"><Dimension valueReference="12"/></Float64>
<Float64 name="w" valueReference="24" causality="output"><Dimension valueReference="12"/></Float64>"""
TYPES_OF_3 = {"Real": "Float64", "Integer": "Int32"}
EXPERIMENT = '<DefaultExperiment startTime="0" stopTime="10" stepSize="0.5"/>'


@cache
def library():
    """Returns the compiled plant, in which every function that plant.c lacks does nothing."""
    folder = assets.cache_dir() / "plant"
    folder.mkdir(parents=True, exist_ok=True)
    names = [
        name for kind in (fmi2.FMU2Slave, fmi3.FMU3Slave) for name in dir(kind) if name.startswith("fmi")
    ]
    stubs = "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names)
    with tempfile.TemporaryDirectory(dir=folder) as own:
        Path(own, "stubs.c").write_text(stubs)
        flags = ["-O1", "-shared", "-fPIC", "-nostdlib", "-ffreestanding", "-fno-stack-protector"]
        sources = [Path(__file__).with_name("plant.c"), "stubs.c"]
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder))
        command = [sys.executable, "-m", "ziglang", "cc", *flags, *sources, "-o", "plant.so"]
        subprocess.run(command, cwd=own, env=os.environ | caches, check=True)
        return Path(own, "plant.so").read_bytes()


def description(version, can_save, abilities):
    state = "FMUstate" if version == 2 else "FMUState"
    if can_save:
        abilities += f' canGetAndSet{state}="true" canSerialize{state}="true"'
    if version == 2:
        variables = [
            f'<ScalarVariable name="{name}" valueReference="{number}" {own}>'
            f"<{kind} {value}/></ScalarVariable>"
            for name, number, kind, own, value in SCALARS + ELEMENTS
        ]
    else:
        variables = [
            f'<{TYPES_OF_3.get(kind, kind)} name="{name}" valueReference="{number}" {own} {value}/>'
            for name, number, kind, own, value in SCALARS
        ]
        variables.append(ARRAYS)
    token = "guid" if version == 2 else "instantiationToken"
    return (
        f'<fmiModelDescription fmiVersion="{version}.0" modelName="plant" {token}="plant">'
        f'<CoSimulation modelIdentifier="plant" {abilities}/>{EXPERIMENT}'
        f"<ModelVariables>{''.join(variables)}</ModelVariables><ModelStructure/></fmiModelDescription>"
    )


def plant(path, version=2, *, can_save=True, abilities="", edits=(), binary=None, content=None):
    """Writes the FMU, and returns its path. `edits` are pairs of texts to replace in its description."""
    text = description(version, can_save, abilities)
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    platform = fmpy.platform if version == 2 else fmpy.platform_tuple
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("modelDescription.xml", text)
        archive.writestr(binary or f"binaries/{platform}/plant.so", content or library())
    return path
