// Parallel loops with a reduction, a critical section and tasks.
#include <stdio.h>

static long fibonacci(int n)
{
    if (n < 12)
        return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
    long first, second;
#pragma omp task shared(first)
    first = fibonacci(n - 1);
    second = fibonacci(n - 2);
#pragma omp taskwait
    return first + second;
}

int main(void)
{
    long sum = 0, members = 0, result = 0;
#pragma omp parallel num_threads(4)
    {
#pragma omp for reduction(+ : sum) schedule(dynamic, 1000)
        for (long i = 0; i < 5000000; i++)
            sum += i * i % 7;
#pragma omp critical
        members++;
#pragma omp single
        result = fibonacci(25);
    }
    printf("%ld %ld %ld\n", sum, members, result);
    return 0;
}
