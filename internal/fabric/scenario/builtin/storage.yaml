about: |
  Replicated storage: default DCQCN is worse than PFC alone, and tuned is better.
  The tuned settings are what 'farwire fabric tune storage' finds.
topology: {kind: leaf-spine, hosts: 16, leaves: 2, spines: 2, uplink: {rate: 400Gbps}}
switch: {buffer: 12MiB}
traffic:
  - {kind: storage, from: h0-h7, to: h8-h15, load: 22%, duration: 3ms, reads: 30%, sizes: {4KB: 0, 16KB: 60%, 128KB: 85%, 2MB: 100%}}
  - {kind: incast, name: rebuild, from: h9-h15, to: h8, size: 1MB, start: 200us, repeat: 2, every: 1.5ms}
variants:
  default: {}
  pfc-only: {hosts: {control: none}}
