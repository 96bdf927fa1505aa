about: |
  Replicated storage: default DCQCN is worse than PFC alone, and tuned is better.
  The tuned settings mark late and recover fast; 'farwire fabric tune storage' starts from them.
mtu: 4096B
topology: {kind: leaf-spine, hosts: 16, leaves: 2, spines: 2, uplink: {rate: 400Gbps}}
switch: {buffer: 12MiB}
traffic:
  - {kind: storage, from: h0-h7, to: h8-h15, load: 22%, duration: 5ms, reads: 30%, sizes: {4KB: 0, 16KB: 60%, 128KB: 85%, 2MB: 100%}}
  - {kind: incast, name: rebuild, from: h9-h15, to: h8, size: 1MB, start: 200us, repeat: 3, every: 1.5ms}
variants:
  default: {}
  pfc-only: {hosts: {control: none}}
  tuned:
    switch: {ecn: {kmin: 800KB, kmax: 3.2MB, pmax: 20%}, pfc: {alpha: 1}}
    hosts: {increase_period: 20us, step: 500Mbps, hyper_step: 2.5Gbps, alpha_period: 4us, decrease_period: 16us, min_rate: 10Gbps}
  extended: {hosts: {mode: extended}, switch: {pfc: off}}
