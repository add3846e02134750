"""One watched run: wires the observer, the ledger, the rules and the report together."""
