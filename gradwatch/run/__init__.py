"""This package wires the observer, the ledger, the rules and the report together for one watched run."""
