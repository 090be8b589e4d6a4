//! Addresses, as a program gives them and as a policy writes them.

use crate::paths;
use alloc::{format, string::String, vec::Vec};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::ops::RangeInclusive;
use core::str::FromStr;
use ipnet::IpNet;
use linux_raw_sys::general::*;
use linux_raw_sys::net::*;

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Internet(SocketAddr),
    Path(Vec<u8>),
    Abstract(Vec<u8>),
    /// Making such a socket is enough to talk to the kernel.
    Netlink,
    /// A kind of socket that could reach an address without naming it.
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    /// `None` stands for any address.
    Internet(Option<IpNet>, RangeInclusive<u16>),
    Path(String),
    Abstract(String),
    Netlink,
}

impl Address {
    /// Where Linux would take a `struct sockaddr` to lead. `None` if nowhere.
    pub fn of(call: u32, bytes: &[u8]) -> Option<Self> {
        let (family, rest) = bytes.split_first_chunk()?;
        let internet = |ip: IpAddr| {
            let ip = match ip.to_canonical() {
                IpAddr::V4(Ipv4Addr::UNSPECIFIED) if call != __NR_bind => {
                    Ipv4Addr::LOCALHOST.into()
                }
                IpAddr::V6(Ipv6Addr::UNSPECIFIED) if call != __NR_bind => {
                    Ipv6Addr::LOCALHOST.into()
                }
                ip => ip,
            };
            Self::Internet(SocketAddr::new(ip, u16::from_be_bytes([rest[0], rest[1]])))
        };
        Some(match (u32::from(u16::from_ne_bytes(*family)), rest) {
            (AF_UNSPEC, _) if call == __NR_connect => return None,
            // UDP takes no family for its own.
            (AF_INET | AF_UNSPEC, _) => internet(IpAddr::from(*rest.get(2..)?.first_chunk::<4>()?)),
            (AF_INET6, _) => internet(IpAddr::from(*rest.get(6..)?.first_chunk::<16>()?)),
            (AF_UNIX, []) => Self::Abstract(Vec::new()),
            (AF_UNIX, [0, name @ ..]) => Self::Abstract(name.into()),
            (AF_UNIX, _) => Self::Path(rest.split(|byte| *byte == 0).next()?.into()),
            (AF_NETLINK, _) => return None,
            _ => Self::Other,
        })
    }

    /// What the arguments of `socket` reach by themselves.
    pub fn of_socket([family, kind, protocol, ..]: [u64; 6]) -> Option<Self> {
        const ORDINARY: [u32; 5] =
            [0, IPPROTO_TCP as _, IPPROTO_UDP as _, IPPROTO_ICMP as _, IPPROTO_ICMPV6 as _];
        let is_ordinary = matches!(kind as u32 & 0xf, SOCK_STREAM | SOCK_DGRAM)
            && ORDINARY.contains(&(protocol as u32));
        match family as u32 {
            AF_UNIX => None,
            AF_INET | AF_INET6 if is_ordinary => None,
            AF_NETLINK => Some(Self::Netlink),
            _ => Some(Self::Other),
        }
    }

    /// The address to which `listen` would bind a socket that now has this one, if it would.
    pub fn of_listener(own: &[u8]) -> Option<Self> {
        Self::of(__NR_bind, own).filter(|it| matches!(it, Self::Internet(own) if own.port() == 0))
    }

    /// The rule that allows just this.
    pub fn rule(&self) -> String {
        let escaped =
            |bytes| paths::escape(&String::from_utf8_lossy(bytes)).replace(['\0', '\u{fffd}'], "*");
        match self {
            Self::Internet(address) => format!("{address}"),
            Self::Path(path) => format!("unix:{}", escaped(path)),
            Self::Abstract(name) => format!("unix:@{}", escaped(name)),
            Self::Netlink => "netlink".into(),
            Self::Other => "a raw or unusual socket".into(),
        }
    }
}

impl Endpoint {
    /// Paths are matched elsewhere.
    pub fn matches(&self, address: &Address) -> bool {
        match (self, address) {
            (Self::Internet(net, ports), Address::Internet(address)) => {
                ports.contains(&address.port()) && net.is_none_or(|net| net.contains(&address.ip()))
            }
            (Self::Abstract(pattern), Address::Abstract(name)) => {
                paths::matches_name(pattern.as_bytes(), name)
            }
            _ => matches!((self, address), (Self::Netlink, Address::Netlink)),
        }
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write an address as 10.0.0.0/8:443, [::1]:8000-8999, *:53, unix:/PATH, \
            unix:@NAME or netlink; host names cannot be used";
        let prefixed =
            text.split_at_checked(5).filter(|(start, _)| start.eq_ignore_ascii_case("unix:"));
        match prefixed.map(|(_, rest)| rest).or(text.starts_with(['/', '@']).then_some(text)) {
            Some(name) if name.starts_with('@') => return Ok(Self::Abstract(name[1..].into())),
            Some(path) => return paths::check(path).map(|()| Self::Path(path.into())),
            None if text.eq_ignore_ascii_case("netlink") => return Ok(Self::Netlink),
            None => {}
        }
        let (host, ports) = match text.rsplit_once(':') {
            Some((host, ports)) if !host.contains(':') || host.contains(']') => (host, ports),
            _ => (text, "*"),
        };
        let (first, last) = if ports == "*" {
            ("0", "65535")
        } else {
            ports.split_once('-').unwrap_or((ports, ports))
        };
        let ports = first.parse().or(Err(FORM))?..=last.parse().or(Err(FORM))?;
        let host = host.replace(['[', ']'], "");
        let net = host.parse().or_else(|_| host.parse::<IpAddr>().map(IpNet::from));
        match net {
            _ if ports.is_empty() => Err("the range of ports is empty"),
            _ if host == "*" => Ok(Self::Internet(None, ports)),
            Ok(net) if net.addr().to_canonical() != net.addr() => {
                Err("write it as IPv4, which covers its mapped form too")
            }
            net => Ok(Self::Internet(Some(net.or(Err(FORM))?), ports)),
        }
    }
}
