about: |
  Sixteen senders to one receiver, under each congestion control.
topology:
  kind: star
  hosts: 17
  link: {rate: 100Gbps, length: 200m}
switch:
  buffer: 32MiB
  ecn: {kmin: 400KB, kmax: 1600KB, pmax: 20%}
traffic:
  - {kind: incast, to: h0, size: 2MB}
variants:
  dcqcn: {}
  pfc-only: {hosts: {control: none}}
  timely: {hosts: {control: timely}}
  hpcc: {hosts: {control: hpcc}}
  dctcp: {hosts: {control: dctcp}, switch: {ecn: {kmin: 300KB, kmax: 300KB}}}
  extended: {hosts: {mode: extended}, switch: {pfc: off}}
