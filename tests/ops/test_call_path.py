import traceback
from pathlib import Path

import pytest

import fastgat
from fastgat.backends import native
from tests.problems import every_score, make_problem, random_graph


@every_score
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_kernel_is_four_frames_from_its_operator(monkeypatch, score, needs_gradient):
    stacks, describe = [], native.problem
    monkeypatch.setattr(
        native, "problem", lambda call: stacks.append(traceback.extract_stack()) or describe(call)
    )
    problem = make_problem(random_graph(), score=score)
    problem(**{name: t.requires_grad_(needs_gradient) for name, t in problem.tensors.items()})
    ours = [
        frame.name for frame in stacks[0] if Path(fastgat.__file__).parent in Path(frame.filename).parents
    ]
    assert ours[0] == f"{score}_attention" and len(ours) == 4
