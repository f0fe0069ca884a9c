"""Agents that use local tools."""
