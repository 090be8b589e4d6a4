# `mixed.pl ROUNDS`: writes a web server's log, parses it into objects, and formats a report.
use strict;
use warnings;
use List::Util qw(max sum);
use Text::Wrap qw(wrap);

package Visitor {
    sub new { my ($class, $address) = @_; bless {address => $address, sizes => []}, $class }

    sub visit {
        my ($self, %request) = @_;
        push @{$self->{sizes}}, $request{size};
        $self->{pages}{$request{page}}++;
    }

    sub bytes { List::Util::sum(@{shift->{sizes}}) }
}

my $state = 1;
sub pick { $state = $state * 48271 % 2147483647; $state % shift }

sub log_line {
    my @folders = qw(news shop images/large api/v2 docs/manual);
    sprintf '10.0.%d.%d - - [%02d/Mar/2024:%02d:%02d] "%s /%s/item%%20%d.html?a=%x&b=%d" %d %d',
        pick(8), pick(250), 1 + pick(28), pick(24), pick(60), pick(9) ? 'GET' : 'POST',
        $folders[pick(5)], pick(400), pick(65536), pick(10), pick(20) ? 200 : 404, pick(50000);
}

for my $round (1 .. shift) {
    my (%visitors, %hours, %parameters, $missing);
    for (map { log_line() } 1 .. 20000) {
        my ($address, $hour, $url, $status, $size) =
            /^(\S+) \S+ \S+ \[[^:]+:(\d\d):\d\d\] "(?:GET|POST) ([^"]+)" (\d{3}) (\d+)$/ or die $_;
        my ($page, $query) = split /\?/, $url;
        $page =~ s/%([0-9a-f]{2})/chr hex $1/gie;
        my %query = map { split /=/ } split /&/, $query;
        $parameters{$query{b}} .= substr $query{a}, 0, 1;
        $hours{$hour}++;
        $missing++ if $status == 404;
        ($visitors{$address} //= Visitor->new($address))->visit(page => lc $page, size => $size);
    }
    my @ranked = sort { $b->[1] <=> $a->[1] or $a->[0] cmp $b->[0] }
        map { [$_->{address}, $_->bytes] } values %visitors;
    my $report = wrap('', '  ', join ', ', map { "$_->[0] took $_->[1] bytes" } @ranked);
    $report =~ s/(\d)(?=(?:\d{3})+ bytes)/$1,/g;
    printf "%d %d %d %d %08x\n", $round, $missing, max(values %hours),
        sum(map { tr/a-f// } values %parameters), unpack '%32N*', $report;
}
