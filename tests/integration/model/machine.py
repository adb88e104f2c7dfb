"""What the model tests share: two replicas on one store, and a seeded Hypothesis run.

MODEL_EXAMPLES sets how many sequences are tried, and MODEL_SEED which.
"""

import asyncio
import copy
import os
import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from hypothesis import seed, settings
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.support.harness import Harness


class ReplicatedMachine(RuleBasedStateMachine):
    """`harness` is the replica that makes the next run."""

    def __init__(self, site_names):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.loop = asyncio.new_event_loop()
        self.harness = self.run_async(Harness(self.directory, site_names).start())
        self.other_replica = copy.copy(self.harness)
        self.other_replica._stack = AsyncExitStack()
        self.run_async(self.other_replica.start())

    def run_async(self, coroutine):
        return self.loop.run_until_complete(coroutine)

    def restart_replicas(self, full_list_threshold):
        """Above `full_list_threshold` live sets, their runs read only part of a service."""
        for replica in (self.harness, self.other_replica):
            replica.full_list_threshold = full_list_threshold
            self.run_async(replica.start())

    def check_convergence(self):
        raise NotImplementedError

    @rule()
    def switch_replica(self):
        self.harness, self.other_replica = self.other_replica, self.harness

    def teardown(self):
        try:
            self.check_convergence()
        finally:
            self.run_async(self.harness.close())
            self.run_async(self.other_replica.close())
            self.loop.close()
            shutil.rmtree(self.directory)


def run_model(machine_class, default_example_count):
    machine = seed(int(os.environ.get("MODEL_SEED", 1)))(machine_class)
    example_count = int(os.environ.get("MODEL_EXAMPLES", default_example_count))
    options = settings(max_examples=example_count, stateful_step_count=30, derandomize=False)
    run_state_machine_as_test(machine, settings=options)
