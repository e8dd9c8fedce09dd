/* What the stand-in drivers share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* NAME_hostname, else NAME, else empty. */
static inline const char *setting(const char *name) {
    char own[256];
    int length = snprintf(own, sizeof own, "%s_", name);
    gethostname(own + length, sizeof own - length);
    return getenv(own) ? getenv(own) : getenv(name) ? getenv(name) : "";
}

static inline int logged(const char *call, long argument) {
    FILE *log = fopen(setting("STAND_IN_LOG"), "a");
    if (log) {
        fprintf(log, "%d %s %ld\n", getpid(), call, argument);
        fclose(log);
    }
    return 0;
}
