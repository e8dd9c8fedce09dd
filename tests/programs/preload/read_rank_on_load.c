/* For LD_PRELOAD: notes the rank as the process starts. */
#include <stdlib.h>

__attribute__((constructor)) static void note_rank(void) {
    const char *rank = getenv("RANK");
    setenv("SEEN", rank ? rank : "none", 1);
}
