/* Sums small and large vectors over all ranks, and checks every element. */
#include <stdio.h>
#include <stdlib.h>

#include <mpi.h>

int main(int argc, char **argv)
{
	enum { MOST = 1 << 20 };
	long *mine = malloc(MOST * sizeof *mine), *sum = malloc(MOST * sizeof *sum);
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int count = 1; count <= MOST; count *= 4) {
		for (int i = 0; i < count; i++)
			mine[i] = (long)i * (rank + 1) + count;
		MPI_Allreduce(mine, sum, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		for (int i = 0; i < count; i++)
			if (sum[i] != (long)i * ranks * (ranks + 1) / 2 + (long)count * ranks)
				MPI_Abort(MPI_COMM_WORLD, 1);
	}
	if (!rank)
		printf("Allreduce over %d ranks is right\n", ranks);
	return MPI_Finalize();
}
