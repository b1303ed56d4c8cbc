"""Trains the trees and the key tables of a boosted model."""
