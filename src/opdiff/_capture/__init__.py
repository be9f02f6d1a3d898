"""Turns a running program into a trace. Most of it imports Dynamo, which comparing does without."""
