"""Shapley values: exact, by regression on sampled coalitions, and from a trained explainer."""

from stook.shapley.explaining import explain
from stook.shapley.explanation import Explanation
from stook.shapley.fastshap import FastSHAP, load
from stook.shapley.players import superpixels
from stook.shapley.surrogate import Surrogate

__all__ = ["Explanation", "FastSHAP", "Surrogate", "explain", "load", "superpixels"]
