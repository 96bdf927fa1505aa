about: |
  Summing in the switches nearly halves the time of a ring Allreduce.
mtu: 4096B
topology: {kind: leaf-spine, hosts: 16, leaves: 4, spines: 4}
variants:
  ring: {traffic: {kind: ring-allreduce, size: 4MB}}
  in-network: {traffic: {kind: switch-allreduce, size: 4MB}}
