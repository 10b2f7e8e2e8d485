"""Stopping tests for ask and tell, against pycma and known minima."""

import numpy as np
import pytest

import functrace as ft
from functrace import optim
from functrace.optim import Status

pytestmark = pytest.mark.usefixtures("double_precision")


def bowl(x):
    return 1 + ((x - 1) ** 2).sum(-1)


def finished(strategy, fun, state=None):
    state = state or strategy.init(np.zeros(3), ft.random.key(0))
    while not strategy.stop(state):
        assert strategy.status(state) == Status.RUNNING
        state = strategy.tell(state, fun(np.asarray(strategy.ask(state))))
    return state


@pytest.mark.parametrize(
    "fun, goal, status, holds",
    [
        (bowl, {}, Status.CONVERGED, lambda state: np.allclose(state.mean, 1, 1e-6)),
        (bowl, {"target": 1.01}, Status.REACHED_TARGET, lambda state: 1 < state.best_value <= 1.01),
        (bowl, {"target": 0.0}, Status.ABOVE_TARGET, lambda state: state.best_value < 1 + 1e-12),
        (bowl, {"max_steps": 7}, Status.MAX_STEPS, lambda state: state.count == 7),
        (lambda x: np.nan * x[:, 0], {"max_steps": 7}, Status.NOT_FINITE, lambda s: s.count == 7),
    ],
)
def test_each_reason_to_stop(fun, goal, status, holds):
    strategy = optim.with_stopping(optim.cma_es(0.5), **goal)
    state = finished(strategy, fun)
    assert strategy.status(state) == status and holds(state)


@pytest.mark.rotating(3)
@pytest.mark.filterwarnings("ignore")
def test_a_tolerance_stops_about_when_pycma_does():
    cma = pytest.importorskip("cma")
    options = {"tolfun": 1e-9, "tolfunhist": 1e-9, "seed": 1, "verbose": -9}
    peer = cma.CMAEvolutionStrategy(np.zeros(3), 0.5, options)
    while not peer.stop():
        asked = peer.ask()
        peer.tell(asked, list(map(bowl, asked)))
    state = finished(optim.with_stopping(optim.cma_es(0.5), tol=1e-9), bowl)
    assert state.best_value < 1 + 1e-9 and 0.7 < state.count / peer.countiter < 1.4


def test_saved_states_resume_with_the_same_candidates(tmp_path):
    plain = optim.cma_es(0.5)
    states = [plain.init(np.zeros(3), ft.random.key(0))]
    for _ in range(9):
        states.append(plain.tell(states[-1], bowl(np.asarray(plain.ask(states[-1])))))
    first, second = (optim.with_stopping(plain, max_steps=count) for count in (6, 9))
    with pytest.raises(TypeError, match="resume"):
        first.stop(states[3])
    ft.save(tmp_path / "state.safetensors", finished(first, bowl, first.resume(states[3])))
    loaded = ft.load(
        tmp_path / "state.safetensors", like=second.init(np.zeros(3), ft.random.key(1))
    )
    np.testing.assert_array_equal(second.ask(finished(second, bowl, loaded)), plain.ask(states[9]))
