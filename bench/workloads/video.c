// `video FRAMES` writes a Y4M film: a camera pans over a landscape, discs cross it at their own
// speeds, the sensor adds noise, and the scene changes every 60 frames.
#include "timing.h"

#define WIDTH 640
#define HEIGHT 360
#define SIDE 1024
#define DISCS 6

static unsigned char landscape[SIDE][SIDE];

// Midpoint displacement, which has detail at every scale.
static void make_landscape(void)
{
    landscape[0][0] = 128;
    for (int step = SIDE / 2, roughness = 90; step; step /= 2, roughness = roughness * 3 / 4)
        for (int y = 0; y < SIDE; y += step)
            for (int x = 0; x < SIDE; x += step) {
                int across = x & step, down = y & step, sum = 0;
                if (!across && !down)
                    continue;
                for (int corner = 0; corner < 4; corner++)
                    sum += landscape[(corner & 1 ? y + down : y - down) % SIDE]
                                    [(corner & 2 ? x + across : x - across) % SIDE];
                int height = sum / 4 + (int)(next_random() % (roughness + 1)) - roughness / 2;
                landscape[y][x] = height < 20 ? 20 : height > 230 ? 230 : height;
            }
}

static int brightness(int frame, int x, int y)
{
    int scene = frame / 60;
    for (int disc = 1; disc <= DISCS; disc++) {
        int across = x - (disc * 97 + frame * disc) % WIDTH;
        int down = y - (disc * 53 + scene * 71 + frame * (DISCS - disc) / 2) % HEIGHT;
        if (across * across + down * down < 400 * disc)
            return 250 - landscape[down + 100 * disc][across + 500];
    }
    // The pan is in quarters of a pixel.
    int quarters = 4 * x + 5 * frame + 1500 * scene, left = quarters / 4, part = quarters % 4;
    const unsigned char *row = landscape[(y + frame / 2 + 400 * scene) % SIDE];
    return (row[left % SIDE] * (4 - part) + row[(left + 1) % SIDE] * part) / 4;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    make_landscape();
    printf("YUV4MPEG2 W%d H%d F30:1 Ip A1:1 C420\n", WIDTH, HEIGHT);
    for (int frame = 0; frame < atoi(argv[1]); frame++) {
        static unsigned char light[HEIGHT][WIDTH], colours[2][HEIGHT / 2][WIDTH / 2];
        for (int y = 0; y < HEIGHT; y++)
            for (int x = 0; x < WIDTH; x++) {
                int value = brightness(frame, x, y);
                light[y][x] = value + next_random() % 4;
                colours[0][y / 2][x / 2] = 100 + value / 5;
                colours[1][y / 2][x / 2] = 150 - value / 6;
            }
        fputs("FRAME\n", stdout);
        CHECK(fwrite(light, sizeof light, 1, stdout) && fwrite(colours, sizeof colours, 1, stdout));
    }
    return fclose(stdout) != 0;
}
