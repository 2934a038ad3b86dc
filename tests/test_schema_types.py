"""To rename a field of the schema is a type error wherever the field is written or read."""

import ast
import re
import shutil
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

# Torch and the like have no bearing on the schema, and reading them would take mypy a minute.
CONFIG = """
[mypy]
check_untyped_defs = True
ignore_missing_imports = True
[mypy-torch.*,lightning.*,pytorch_lightning.*,lightning_utilities.*,numpy.*,rich.*,jinja2.*,plotly.*]
follow_imports = skip
follow_imports_for_stubs = True
"""
SCHEMA = ROOT / "lightning_gpustats" / "_format" / "schema.py"
ERROR = re.compile(r'^\w+/(\w+)/.*(?:no attribute|keyword argument) "(\w+)"', re.MULTILINE)


def records_in(tree):
    return [node for node in tree.body if isinstance(node, ast.ClassDef)]


def fields_of(record):
    return [statement for statement in record.body if isinstance(statement, ast.AnnAssign)]


def renamed_schema(depth):
    """Renames plain fields at depth 0, sections at 1, and those of run.json at 2. A lost section hides its fields."""
    tree = ast.parse(SCHEMA.read_text())
    names = {record.name for record in records_in(tree)}
    for record in records_in(tree):
        for field in fields_of(record):
            is_section = bool(names & set(re.findall(r"\w+", ast.unparse(field.annotation))))
            if depth == is_section * (2 if record.name == "RunFile" else 1):
                for node in ast.walk(record):
                    if isinstance(node, ast.Attribute) and ast.unparse(node) == f"self.{field.target.id}":
                        node.attr += "_renamed"
                field.target.id += "_renamed"
    return ast.unparse(tree)


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    """For each field's name, the folders that have a type error once it is renamed."""
    folder, found = tmp_path_factory.mktemp("renamed"), defaultdict(set)
    package = shutil.copytree(ROOT / "lightning_gpustats", folder / "lightning_gpustats")
    (folder / "mypy.ini").write_text(CONFIG)
    for depth in range(3):
        (package / "_format" / "schema.py").write_text(renamed_schema(depth))
        mypy = subprocess.run([sys.executable, "-m", "mypy", package.name], cwd=folder, capture_output=True, text=True)
        for part, name in ERROR.findall(mypy.stdout):
            found[name].add(part)
    return dict(found)


@pytest.mark.parametrize(
    ("field", "writer"),
    [
        ("steady_batches", "_core"),
        ("fused_optimizer", "_core"),
        ("in_collective", "_core"),
        ("max_sm_clock_mhz", "_gpu"),
        ("share_by_dtype", "_flops"),
        ("peak_module", "_memory"),
        ("requested_bytes", "_memory"),
        ("rated_tflops", "_timing"),
        ("avoidable_ms", "_profile"),
        ("time_tracer", "_timing"),
    ],
)
def test_both_the_writer_and_the_report_fail(failing, field, writer):
    assert {writer, "_report"} <= failing[field]


def test_no_field_can_be_renamed_unnoticed(failing):
    """Only the schema's own methods use the fields of `CardEnergy`."""
    records = [record for record in records_in(ast.parse(SCHEMA.read_text())) if record.name != "CardEnergy"]
    assert {field.target.id for record in records for field in fields_of(record)} - failing.keys() == set()
