/*
 * Sums vectors over all ranks, and puts them in a neighbour's window, checking every element.
 * Each size has buffers of its own, so the library's registration cache sees them come and go.
 */
#include <stdio.h>
#include <stdlib.h>

#include <mpi.h>

static int rank, ranks;

static long element(int of_rank, int i, int count)
{
	return (long)i * (of_rank + 1) + count;
}

static void try_size(int count)
{
	long *mine = malloc(count * sizeof *mine), *got = malloc(count * sizeof *got);
	MPI_Win window;

	for (int i = 0; i < count; i++)
		mine[i] = element(rank, i, count);
	MPI_Allreduce(mine, got, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < count; i++)
		if (got[i] != (long)i * ranks * (ranks + 1) / 2 + (long)count * ranks)
			MPI_Abort(MPI_COMM_WORLD, 1);

	MPI_Win_create(got, count * sizeof *got, sizeof *got, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_fence(0, window);
	MPI_Put(mine, count, MPI_LONG, (rank + 1) % ranks, 0, count, MPI_LONG, window);
	MPI_Win_fence(0, window);
	MPI_Win_free(&window);
	for (int i = 0; i < count; i++)
		if (got[i] != element((rank + ranks - 1) % ranks, i, count))
			MPI_Abort(MPI_COMM_WORLD, 2);
	free(mine);
	free(got);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int round = 0; round < 2; round++)
		for (int count = 1; count <= 1 << 20; count *= 16)
			try_size(count + round);
	if (!rank)
		printf("%d ranks agree\n", ranks);
	return MPI_Finalize();
}
