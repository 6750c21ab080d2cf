// Runs kernels for run_on_arm.py. Each line of input names a library, whose arguments lie in the shared file.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **given) {
    int file = open(given[1], O_RDWR);
    void *shared = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED) return perror(given[1]), 1;
    printf("%lu\n", (unsigned long)shared);
    for (char path[4096]; fflush(stdout), scanf(" %4095[^\n]", path) == 1;) {
        void *library = dlopen(path, RTLD_NOW);
        if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
        ((void (*)(void *))dlsym(library, "kernel"))(shared);
        puts("done");
    }
}
