"""The record of the running backward pass."""

import threading
import weakref

import torch

from tek.pytorch import backward_pass


def test_exit_waits_for_a_thread_that_still_holds_a_finished_pass(device):
    held, x = [], torch.ones(1, device=device, requires_grad=True)
    x.register_hook(lambda _: held.append(backward_pass.current()))
    x.sum().backward()
    finished = weakref.ref(held[0])
    threading.Timer(0.05, held.clear).start()
    backward_pass._let_autograd_finish()
    assert finished() is None
