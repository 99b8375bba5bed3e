"""Runs inside each Python worker, and answers this node's launcher. It only reads; the launcher draws the conclusions.

It uses only the standard library and relative imports, because it is loaded by path into any interpreter from 3.8 on.
It wraps nothing of torch's, never imports it, and its failure never fails the worker.
"""
