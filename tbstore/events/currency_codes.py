"""The codes and symbols of currencies."""

_ISO_4217_CODES = """
AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN BZD CAD CDF CHF CLP CNY
COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS
INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU
MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK
SGD SHP SLE SOS SRD SSP STN SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU UZS VES VND VUV WST XAF XCD XOF
XPF YER ZAR ZMW ZWG
"""
CODES = frozenset(_ISO_4217_CODES.split())
CODES_THAT_ARE_WORDS = {"ALL", "BOB", "CUP", "GEL", "KGS", "MAD", "MOP", "PEN", "TOP", "TRY"}
# ISO 4217 gives these no minor unit, except COP and IDR, whose minor units are out of use.
_CODES_WITHOUT_DECIMALS = "BIF CLP COP DJF GNF IDR ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF"
CODES_WITHOUT_DECIMALS = _CODES_WITHOUT_DECIMALS.split()
_DOLLAR_CODES = " ".join(["ARS BRL CLP COP DOP MXN UYU", *(code for code in CODES if code.endswith("D"))])
# Each symbol, in upper case and without a final dot, with the currencies that it can mean.
CODES_BY_SYMBOL = {
    "$": _DOLLAR_CODES, "US$": "USD", "$US": "USD", "C$": "CAD NIO", "CA$": "CAD", "A$": "AUD", "AU$": "AUD",
    "NZ$": "NZD", "HK$": "HKD", "S$": "SGD", "NT$": "TWD", "MX$": "MXN", "R$": "BRL", "€": "EUR", "£": "GBP EGP GIP",
    "¥": "JPY CNY", "￥": "JPY CNY", "JP¥": "JPY", "CN¥": "CNY", "円": "JPY", "元": "CNY TWD", "RMB": "CNY",
    "₩": "KRW", "원": "KRW", "₹": "INR", "RS": "INR LKR NPR PKR", "₽": "RUB", "РУБ": "RUB BYN", "₴": "UAH",
    "ГРН": "UAH", "₺": "TRY", "TL": "TRY", "₪": "ILS", "₫": "VND", "฿": "THB", "₱": "PHP", "₦": "NGN", "₸": "KZT",
    "KR": "DKK ISK NOK SEK", "ZŁ": "PLN", "KČ": "CZK", "FT": "HUF", "LEI": "RON MDL", "FR": "CHF", "SFR": "CHF",
    "R": "ZAR", "RM": "MYR", "RP": "IDR",
}  # fmt: skip
