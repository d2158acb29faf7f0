"""Changes to cells, which the kernel and the Lab extension must make alike."""

from nbguard.model.cell_change import CellChange

_ZERO = CellChange.of_flags("--workers 0")
_FOLDER = r'--checkpoint-dir "C:\My --workers #1\new"'

# Each has the change, the cell before, and the cell after.
CASES = [
    (_ZERO, "fit()", "%%guarded_train --workers 0\nfit()"),
    (_ZERO, "%%time\nfit()", "%%guarded_train --workers 0\n%%time\nfit()"),
    (
        _ZERO,
        "\n%%capture\n%%guarded_train --workers=4 --timeout 77  # it's --workers 9\nfit()\n",
        "\n%%capture\n%%guarded_train --workers 0 --timeout 77  # it's --workers 9\nfit()\n",
    ),
    (_ZERO, "%%guarded_train \N{EN DASH}workers 2\nfit()", "%%guarded_train --workers 0\nfit()"),
    (_ZERO, f"%%guarded_train {_FOLDER}\nfit()", f"%%guarded_train {_FOLDER} --workers 0\nfit()"),
    (
        CellChange.of_flags("--resume"),
        "%%guarded_train --checkpoint --checkpoint-every 5 --resume-from a\nfit()",
        "%%guarded_train --resume --checkpoint-every 5\nfit()",
    ),
    (
        CellChange(old="keep(x)", new=r"keep(x.clone(), '$&\1')"),
        "%%guarded_train --recover\nfor x in xs:\n\tkeep(x)\nalso_keep(x)",
        "%%guarded_train --recover\nfor x in xs:\n\tkeep(x.clone(), '$&\\1')\nalso_keep(x)",
    ),
]
