about: |
  Each host of a fat tree sends to one other.
topology: {kind: fat-tree, hosts: 54}
traffic:
  - {kind: permutation, size: 1MB}
variants:
  dcqcn: {}
  pfc-only: {hosts: {control: none}}
  extended: {hosts: {mode: extended}, switch: {pfc: off}}
