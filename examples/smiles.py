"""Molecules from a CSV file of SMILES strings and targets. Needs RDKit."""

import csv
import gzip
import math
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data


def read_smiles(path: Path, smiles_column: str, target_column: str) -> list[Data]:
    """Atom types and bond types are numbered as they first appear."""
    try:
        from rdkit import Chem
    except ImportError:
        raise ValueError("reading SMILES needs RDKit: pip install rdkit") from None

    graphs: list[Data] = []
    atom_types: dict[Any, int] = {}
    bond_types: dict[Any, int] = {}
    for line, (smiles, target) in _cells(path, smiles_column, target_column):
        if not smiles or (molecule := Chem.MolFromSmiles(smiles)) is None:
            raise ValueError(f"{path}, line {line}: {smiles!r} is not a valid SMILES string")
        if not math.isfinite(y := _number(target)):
            raise ValueError(f"{path}, line {line}: the target {target!r} is not a number such as -1234.5")
        atoms = [(atom.GetSymbol(), atom.GetFormalCharge(), atom.GetTotalNumHs()) for atom in molecule.GetAtoms()]
        bonds = [
            (bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), bond_types.setdefault(bond.GetBondType(), len(bond_types)))
            for bond in molecule.GetBonds()
        ]
        edges = torch.tensor(bonds + [(v, u, kind) for u, v, kind in bonds], dtype=torch.long).view(-1, 3).T
        x = torch.tensor([atom_types.setdefault(atom, len(atom_types)) for atom in atoms])
        graphs.append(Data(x=x, edge_index=edges[:2], edge_attr=edges[2], y=torch.tensor([y])))
    return graphs


def _cells(path: Path, *columns: str) -> list[tuple[int, list[str]]]:
    """The line number and these columns of each row that is not empty."""
    # Other columns, such as names, may be in any encoding.
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        lines = file.readlines()
    reader = csv.reader(
        lines, delimiter=max(",;\t", key=next(filter(str.strip, lines), "").count), skipinitialspace=True
    )
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    header = [name.lower() for name in next(rows, [])]
    for column in columns:
        if header.count(column.lower()) != 1:
            raise ValueError(
                f"{path} must be UTF-8 text whose first row names one column {column!r}, but that row has "
                f"{repr(header)[:400]}; choose columns with --smiles and --target"
            )
    cells = []
    for row in rows:
        if any(row[len(header) :]) or len(row) < len(header):
            raise ValueError(f"{path}, line {reader.line_num}: {len(row)} cells, but the header has {len(header)}")
        cells.append((reader.line_num, [row[header.index(column.lower())] for column in columns]))
    return cells


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
