version: "2"

run:
  tests: true

linters:
  default: standard
  enable:
    - copyloopvar
    - depguard
    - errorlint
    - misspell
    - nolintlint
    - unconvert
  settings:
    misspell:
      locale: UK
      mode: restricted
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      rules:
        protocol-packages-do-no-io:
          files:
            - "**/internal/{rdma,roce/wire,roce/cc,roce/transport,roce/cm,secure}/*.go"
            - "!$test"
          deny:
            - { pkg: net$, desc: sockets belong to the driver }
            - { pkg: os$, desc: files belong to the driver }
            - { pkg: sync$, desc: locks belong to the driver }
  exclusions:
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
