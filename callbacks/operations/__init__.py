"""Callbacks for long runs: preemption, time budgets and steering."""
