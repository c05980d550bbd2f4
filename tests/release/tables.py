"""The files that the stored checkpoints of tables were trained on."""

from pathlib import Path

# As text, the classes sort in another order.
CLASSES = [(2, 10, 33)[node * node // 7 % 3] for node in range(60)]


def _write(name, rows):
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def save():
    # A directed ring, on which each node's features tell the class of its neighbour on one side.
    entries = "".join(f"{node + 1} {(node + 1) % 60 + 1}\n" for node in range(60))
    Path("ring.mtx").write_text(f"%%MatrixMarket matrix coordinate pattern general\n60 60 60\n{entries}")
    rows = [[k, *(1 + 9 * (CLASSES[k - 1] == c) for c in (2, 10, 33)), CLASSES[k]] for k in range(60)]
    _write("nodes.csv", [["id", "f", "g", "h", "label"], *rows])

    # Columns in natural units and a rare class, on a ring that KONECT's header calls undirected.
    Path("out.ring").write_text("% sym unweighted\n" + "".join(f"{k} {(k + 7) % 63}\n" for k in range(63)))
    rows = [[k, 20 + k % 7 * 5 + k % 4, k * k % 11 - 5, int(k % 7 == 6)] for k in range(63)]
    _write("people.csv", [["id", "age", "balance", "label"], *rows])
    rows = [[k, age if k % 5 else "", "abc"[k % 3], 100 * age + k % 3] for k, age, *_ in rows]
    _write("pay.csv", [["id", "age", "team", "pay"], *rows])
