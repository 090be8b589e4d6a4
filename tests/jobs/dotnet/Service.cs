// Listens on the loopback port in its argument. It keeps a sum in a file, and ends at /stop.
using System.Diagnostics;
using System.Text.RegularExpressions;

var builder = WebApplication.CreateBuilder();
builder.Logging.ClearProviders();
var app = builder.Build();
var turn = new Lock();

app.MapGet("/add/{number:int}", (int number) =>
{
    lock (turn)
    {
        var sum = number + (File.Exists("data/sum") ? long.Parse(File.ReadAllText("data/sum")) : 0);
        File.WriteAllText("data/sum", $"{sum}");
        return new { sum };
    }
});
app.MapGet("/work", () =>
{
    var digits = new Regex("7.*7", RegexOptions.Compiled);
    var count = Enumerable.Range(0, 500_000).AsParallel().Count(it => digits.IsMatch($"{it}"));
    GC.Collect();
    try { return $"{((string)null).Length}"; }
    catch (NullReferenceException) { return $"{count}"; }
});
app.MapGet("/child", () =>
{
    using var child = Process.Start(new ProcessStartInfo("/bin/echo", "from a child") { RedirectStandardOutput = true });
    var output = child.StandardOutput.ReadToEnd();
    child.WaitForExit();
    return output;
});
app.MapGet("/stop", () => app.Lifetime.StopApplication());
app.Run($"http://127.0.0.1:{args[0]}");
