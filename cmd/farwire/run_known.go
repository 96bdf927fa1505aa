package main

import (
	"os"
	"slices"
	"strings"
)

// knownNeeds are the settings that well-known programs need on this device.
var knownNeeds = map[string]string{
	// UCX's strong fence reads with a key that only mlx5 NICs have.
	"UCX_FENCE_MODE": "weak",
	// Open MPI uses UCX only with the NICs that it knows.
	"OMPI_MCA_pml_ucx_tls":     "any",
	"OMPI_MCA_pml_ucx_devices": "any",
}

// Open MPI's launcher passes only these variables to other hosts. The value needs
// quotes, which "env $(farwire run --print-env)" would keep, so it is not printed.
const forwardedByOpenMPI, forwarded = "PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*,FARWIRE_*,LD_PRELOAD,UCX_FENCE_MODE,UCX_WARN_UNUSED_ENV_VARS"

// addKnownNeeds keeps what the user has set, even to nothing.
func addKnownNeeds(variables map[string]string, printed bool) {
	offer := func(name, value string) {
		if own, set := os.LookupEnv(name); set {
			value = own
		}
		variables[name] = value
	}
	for name, value := range knownNeeds {
		offer(name, value)
	}
	// An older UCX warns of a setting that it lacks. The warning stays if it could be about one of the user's.
	if !slices.ContainsFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "UCX_") }) {
		variables["UCX_WARN_UNUSED_ENV_VARS"] = "n"
	}
	if !printed {
		offer(forwardedByOpenMPI, forwarded)
	}
}
