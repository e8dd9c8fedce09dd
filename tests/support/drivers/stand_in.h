/* What the stand-in drivers share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static inline const char *setting(const char *name) { return getenv(name) ? getenv(name) : ""; }

static inline int logged(const char *call, long argument) {
    FILE *log = fopen(setting("STAND_IN_LOG"), "a");
    if (log) {
        fprintf(log, "%d %s %ld\n", getpid(), call, argument);
        fclose(log);
    }
    return 0;
}
