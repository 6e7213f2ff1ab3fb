"""Try algorithms and settings in one process, before asking anyone to join."""

from localsgd.simulation.problem import Problem
from localsgd.simulation.simulator import Point, Result, Simulation, simulate
from localsgd.simulation.splits import split_rows

__all__ = ["Point", "Problem", "Result", "Simulation", "simulate", "split_rows"]
