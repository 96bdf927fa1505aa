about: |
  ECMP puts several flows on one link while others idle; spraying does not.
  Extended mode spreads over eight source ports by itself, and takes the reordering.
mtu: 4096B
topology: {kind: leaf-spine, hosts: 32, leaves: 4, spines: 8}
traffic:
  - {kind: permutation, size: 4MB}
variants:
  ecmp: {}
  eight-paths: {hosts: {mode: extended}, switch: {pfc: off}}
  sprayed: {hosts: {mode: extended}, switch: {pfc: off, routing: spray}}
