{ print $7 "\t" $10 }
